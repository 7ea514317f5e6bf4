"""Finds the anonymous memory that is shown to belong to glibc's malloc or to CPython's.

Moved memory differs from anonymous memory in one way: after MADV_DONTNEED it holds the file's bytes, not zeros.
jemalloc, mimalloc and Go count on those zeros, and would compute wrong results in silence. These two do not:
glibc's calloc clears all of a heap that was ever in use, and CPython only ever unmaps an arena.

The layouts are those of glibc 2.26 and later (malloc/malloc.c and arena.c), and of CPython 3.10 and later
(Objects/obmalloc.c and pycore_obmalloc.h). Memory that is laid out in any other way stays where it is.
"""

import re
import struct
from itertools import pairwise
from typing import NamedTuple

from devwatch.processes.swap.memory import PAGE, Mapping, Memory, Range, joined, length_of
from devwatch.processes.swap.store import swap_file

_LIBC = re.compile(rb"/libc(\.so\.6|-2\.)")
_HEAP_MAX = 64 << 20  # the size and the alignment of a thread's heap
_HEAP_INFO = struct.Struct("4Q")  # ar_ptr, prev, size, mprotect_size
# The end of malloc_par: six ints, with n_mmaps and n_mmaps_max; mmapped_mem, its peak, sbrk_base, tcache_bins.
_MALLOC_PAR = struct.Struct("6i4Q")
# n_mmaps_max is the third int from glibc 2.35 on, and the fourth before. Allowing any place would also match one
# word early, where the peak passes for sbrk_base if the heap lies at a low address.
_N_MMAPS_MAX = slice(2, 4)
_DEFAULT_MMAP_MAX, _TCACHE_MAX_BINS = 65536, 64
_CHUNK = struct.Struct("QQ")  # prev_size, and size with its flags
_IS_MMAPPED = 2
_ALIGNED_CHUNKS = [(1 << bits) - _CHUNK.size for bits in range(6, 13)]  # where memalign puts a second header
_POOL, _POOLS_IN_ARENA = 16 << 10, 63  # an arena that happens to be aligned has one more
_POOL_HEADER = struct.Struct("I4xQ16x4I")  # count, freeblock, arenaindex, szidx, nextoffset, maxnextoffset


class Owned(NamedTuple):
    heaps: list[Range]  # glibc's heaps and CPython's pools
    chunks: list[Range] | None  # allocations with a mapping of their own; None if they could not be verified


class _Malloc(NamedTuple):
    heap_start: int
    chunk_count: int | None
    in_chunks: int  # bytes, by glibc's own count


def find_owned(memory: Memory, mappings: list[Mapping], program: bytes) -> Owned:
    """A chunk's header is two numbers, which anybody's data may resemble. So the chunks count only if their sizes
    add up to glibc's own total."""
    malloc = _find_malloc(memory, mappings, program)
    walk = _Walk(memory, mappings, reads_swap=False)
    if malloc is None:
        return Owned(walk.pools, [])
    chunks = (
        _sift(_Walk(memory, mappings, reads_swap=True), malloc) if walk.excess_over(malloc) else walk.chunks
    )
    first_page = malloc.heap_start + -malloc.heap_start % PAGE
    main_heap = [(max(each.start, first_page), each.end) for each in mappings if each.name == b"[heap]"]
    return Owned(main_heap + walk.heaps + walk.pools, chunks)


def _sift(walk: "_Walk", malloc: _Malloc) -> list[Range] | None:
    """If exactly one header is false, then its size is the excess, and the chunks of other sizes are true."""
    excess = walk.excess_over(malloc)
    others = [(start, end) for start, end in walk.chunks if end - start != excess]
    is_one_false = len(walk.chunks) - 1 == malloc.chunk_count and len(others) < len(walk.chunks)
    return others if is_one_false or not excess else None


def _find_malloc(memory: Memory, mappings: list[Mapping], program: bytes) -> _Malloc | None:
    """glibc's statistics have no public symbol. They are known by their pointer to the main heap and their defaults.
    Where another malloc has replaced glibc's, that pointer is null."""
    heaps = joined(
        (each.start, each.end) for each in mappings if each.name == b"[heap]" or swap_file(each.name)
    )
    libc = [each for each in mappings if each.dirty and _LIBC.search(each.name)]
    for mapping in libc or [each for each in mappings if each.name == program]:  # it may be linked statically
        if not (mapping.is_plain or mapping.is_locked) or not mapping.dirty:
            continue
        data = memory.read(mapping.start, min(mapping.end - mapping.start, 1 << 20))
        for offset in range(0, len(data) - _MALLOC_PAR.size, 8):
            *settings, total, peak, base, bins = _MALLOC_PAR.unpack_from(data, offset)
            has_a_default = _DEFAULT_MMAP_MAX in settings[_N_MMAPS_MAX] or bins == _TCACHE_MAX_BINS
            if (
                has_a_default
                and total % PAGE == peak % PAGE == 0
                and any(start <= base < end for start, end in heaps)
            ):
                counts = (count for count, most in pairwise(settings) if most == _DEFAULT_MMAP_MAX)
                return _Malloc(base, next(counts, None), total)
    return None


class _Walk:
    """One pass over the address space, which looks for a header on each page that nothing has claimed yet.

    Reading the headers of swapped chunks would bring them back from the disk in every round. That is seldom
    needed: a chunk that is only partly swapped keeps its first page in RAM, and the others need only be counted.
    """

    def __init__(self, memory: Memory, mappings: list[Mapping], reads_swap: bool) -> None:
        self._memory = memory
        self.heaps: list[Range] = []
        self.pools: list[Range] = []
        self.chunks: list[Range] = []
        self._in_unread_chunks = 0
        self._next = 0  # everything below this address is settled
        usable = [each for each in mappings if each.is_anonymous or _holds_chunks(each)]
        stretches = joined((each.start, each.end) for each in usable)[::-1]
        for mapping in usable:
            while stretches[-1][1] < mapping.end:
                stretches.pop()
            self._next = max(self._next, mapping.start)
            if mapping.is_anonymous:
                self._search(mapping, stretches[-1][1])
            elif reads_swap:
                while self._next < mapping.end and self._claim_chunk(stretches[-1][1]):
                    pass
            else:
                self._in_unread_chunks += max(0, mapping.end - self._next)

    def excess_over(self, malloc: _Malloc) -> int:
        return self._in_unread_chunks + length_of(self.chunks) - malloc.in_chunks

    def _search(self, mapping: Mapping, limit: int) -> None:
        # Of what we look for, only threads' heaps are mapped with MAP_NORESERVE. Most other allocators use it.
        step = _HEAP_MAX if mapping.is_noreserve else PAGE
        while mapping.dirty and (start := self._next + -self._next % step) < mapping.end:
            self._next = start
            if self._memory.pages(start, start + PAGE) == b".":
                self._next = next(self._memory.touched(start, mapping.end), (mapping.end,))[0]
            elif not (
                self._claim_heap()
                or (step == PAGE and (self._claim_pools(limit) or self._claim_chunk(limit)))
            ):
                self._next += PAGE

    def _claim_heap(self) -> bool:
        start = self._next
        if start % _HEAP_MAX:
            return False
        arena, previous, size, usable = _HEAP_INFO.unpack(self._memory.read(start, _HEAP_INFO.size))
        # An arena follows the header of its first heap. That header grew in glibc 2.35.
        is_linked = arena % _HEAP_MAX in (32, 48) and previous % _HEAP_MAX == 0
        is_first = start < arena < start + PAGE
        is_sized = 0 < size <= usable <= _HEAP_MAX and size % PAGE == usable % PAGE == 0
        if not (is_linked and is_sized and is_first == (previous == 0)):
            return False
        self.heaps.append((start + PAGE, start + usable))  # the header stays in RAM, for the next round
        self._next = start + _HEAP_MAX
        return True

    def _claim_pools(self, limit: int) -> bool:
        start = end = self._next + -self._next % _POOL
        if start != self._next or (arena := self._arena_of(start, limit)) is None:
            return False
        last = start + (_POOLS_IN_ARENA - 1) * _POOL
        if self._arena_of(last, limit) == arena:  # an arena is contiguous
            end = last
        while self._arena_of(end, limit) == arena:
            end += _POOL
        self.pools.append((start + -start % PAGE, end - end % PAGE))
        self._next = end + -end % PAGE
        return True

    def _arena_of(self, pool: int, limit: int) -> int | None:
        """The index of the arena, if a pool begins at this address."""
        if pool + _POOL > limit:
            return None
        count, free, arena, size_class, fresh, last = _POOL_HEADER.unpack(
            self._memory.read(pool, _POOL_HEADER.size)
        )
        size = 16 * (size_class + 1)
        blocks, rest = divmod(fresh - _POOL_HEADER.size, size)
        is_sized = size <= 512 and last == _POOL - size and fresh <= _POOL and not rest and count <= blocks
        return arena if is_sized and (pool < free < pool + _POOL if free else fresh > last) else None

    def _claim_chunk(self, limit: int) -> bool:
        start = self._next
        page = self._memory.read(start, PAGE)
        before, size = _CHUNK.unpack_from(page)
        if before or size % PAGE != _IS_MMAPPED:
            return False
        for offset in _ALIGNED_CHUNKS:  # realloc keeps only that header up to date
            before, rest = _CHUNK.unpack_from(page, offset)
            if before == offset and (offset + rest) % PAGE == _IS_MMAPPED:
                size = offset + rest
                break
        end = start + size - _IS_MMAPPED
        if not start < end <= limit:
            return False
        self.chunks.append((start, end))
        self._next = end
        return True


def _holds_chunks(mapping: Mapping) -> bool:
    file = swap_file(mapping.name)
    return file is not None and file.holds_chunks
