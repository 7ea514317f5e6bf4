import json

from hypothesis import given
from hypothesis import strategies as st

from devwatch import protocol
from devwatch.ipc.peers import Hello, Peer

KEYS = st.sampled_from(
    ["id", "steps", "state_bytes", "devices", "outcome", "detail", "event", "fields", "level"]
)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3)
)
MESSAGES = st.builds(
    lambda kind, fields: json.dumps({"v": protocol.VERSION, "type": kind, **fields}).encode(),
    st.sampled_from(["state", "result", "progress", "event"]) | VALUES,
    st.dictionaries(KEYS, VALUES),
)


@given(st.binary() | MESSAGES)
def test_any_line_is_refused_as_a_value_error_or_leaves_a_sane_state(line):
    peer = Peer(None, 2, 0, Hello("agent"))
    try:
        peer.receive(protocol.decode(line))
    except ValueError:
        assert peer.steps == 0
    assert peer.steps >= 0
    assert (peer.state.state_bytes or 0) >= 0
