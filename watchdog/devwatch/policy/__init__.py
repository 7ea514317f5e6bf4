"""The pure core: (state, config, sample) -> (state, decisions). No I/O, no clock.

Each sample updates three things for each pool:

- a trend, from which `forecast` tells the time left;
- a trail, from which `blame` tells who took the last of the room;
- for each rule that watches the pool, a timer, which `rules` moves through these states:

      clear    --all conditions hold-->   pending
      pending  --one does not-->          clear
      pending  --held for `for`-->        active    "fired", unless in its cooldown
      active   --cooldown over, holds-->  active    "fired" again
      active   --past the clear line-->   clear     "cleared"

An unknown reading moves nothing forward. `engine` ties these together, and `pacing` says when to look again.
"""
