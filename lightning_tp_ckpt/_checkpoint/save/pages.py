"""Plans a save: cuts its files into stripes, each with a writer, and those into pages, each the size of a bucket.

A writer gathers the tensors' bytes for one page in each round. A single writer has one stripe for each file.
"""

import bisect
import functools
import itertools
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from lightning_tp_ckpt._base.memory import byte_view, row_major
from lightning_tp_ckpt._checkpoint.save import computed
from lightning_tp_ckpt._checkpoint.save.computed import Computed, FetchedBlock
from lightning_tp_ckpt._comm.planning import stripes
from lightning_tp_ckpt._comm.planning.planner import Bucket, BucketPlanner, Job, nearest_holder
from lightning_tp_ckpt._comm.planning.shard_map import Ranks
from lightning_tp_ckpt._formats.page_writer import ItemBytes, Page
from lightning_tp_ckpt._formats.writer import FileLayout, WriteItem
from lightning_tp_ckpt._sharding.boxes import Box, dot, span

_LEAST_PAGE = 512


class Stripe(NamedTuple):
    file: int
    start: int
    stop: int
    writer: int


class SavePlan(NamedTuple):
    """One rank's part. It writes `pages`, one in each of the first rounds."""

    buckets: list[Bucket]
    rounds: int
    pages: list[Page]

    def jobs_sent(self, rank: int) -> set[int]:
        """Returns the jobs of which this rank gives some bytes, to itself or to another writer."""
        found = set()
        for jobs, program, writer, _ in self.buckets:
            parts = program.own if writer == rank else [part for each in program.messages for part, _ in each.parts]
            found |= {jobs[part.chunk] for part in parts}
        return found


class PagePlanner:
    """`jobs` says how the ranks hold each tensor that the files need. Buckets number the jobs in that order."""

    def __init__(
        self, layouts: Sequence[FileLayout], jobs: Mapping[WriteItem, Job], hosts: Sequence[Hashable], page_bytes: int
    ) -> None:
        self._layouts, self._jobs, self._hosts = layouts, jobs, hosts
        self._items = [[computed.simplified(item) for item in layout.items] for layout in layouts]
        is_computed = any(isinstance(item.name, Computed) for items in self._items for item in items)
        self._page_bytes = max(computed.BLOCK_BYTES if is_computed else _LEAST_PAGE, page_bytes // 16 * 16)
        self._grids: dict[Hashable, tuple[list[Box], list[int]]] = {}

    def whole_files(self) -> list[Stripe]:
        return [Stripe(file, 0, layout.size, 0) for file, layout in enumerate(self._layouts)]

    def striped(self, writers: Sequence[int], units: Sequence[int], *, in_order: bool) -> list[Stripe]:
        """Cuts stripes that end on multiples of each file's unit. With `in_order`, each writer gets one run."""
        total = sum(layout.size for layout in self._layouts)
        fair = total // (stripes.STRIPES_PER_RANK * len(writers))
        wanted = max(total // stripes.MOST_STRIPES, min(self._page_bytes, fair))
        cuts = [
            (file, start, min(start + step, layout.size))
            for file, (layout, unit) in enumerate(zip(self._layouts, units, strict=True))
            for step in [unit * max(1, wanted // unit)]
            for start in range(0, layout.size, step)
        ]
        if in_order:
            chosen = stripes.assign_in_order([stop - start for _, start, stop in cuts], writers)
        else:
            facts = [(stop - start, self._holders(file, (start + stop) // 2)) for file, start, stop in cuts]
            chosen = stripes.assign(facts, writers, self._hosts)
        return [Stripe(*cut, writer) for cut, writer in zip(cuts, chosen, strict=True)]

    def plan(self, rank: int, cuts: Sequence[Stripe]) -> SavePlan:
        numbers = {item: number for number, item in enumerate(self._jobs)}
        planner = BucketPlanner(rank, self._hosts, list(self._jobs.values()), gathering=True)
        held = functools.cache(lambda job: _held_ranges(job, rank))
        sends = functools.cache(lambda holders, writer: nearest_holder(holders, writer, self._hosts) == rank)
        buckets, pages, rounds = [], [], Counter[int]()
        for stripe in cuts:
            layout, writer = self._layouts[stripe.file], stripe.writer
            sent: list[tuple[int, int]] = []  # ranges of the file in which this rank may have bytes to send, last first
            for number in layout.items_near(stripe.start, stripe.stop) if writer != rank else ():
                offset, job = layout.offsets[number], self._jobs.get(self._items[stripe.file][number])
                own = [(0, layout.sizes[number])] if job is None else [r for h, r in held(job) if sends(h, writer)]
                sent += [(offset + start, offset + stop) for start, stop in own]
            sent.sort(reverse=True)
            for page in self._pages(stripe):
                while sent and sent[-1][1] <= page.start:
                    sent.pop()
                if writer == rank or (sent and sent[-1][0] < page.stop):
                    boxes = [(numbers[item], box) for *_, block in self._blocks(page) for item, box in block.fetches]
                    bucket = planner.bucket(boxes, writer, rounds[writer])
                    buckets += [bucket] if writer == rank or bucket.program.ops else []
                    pages += [page] if writer == rank else []
                rounds[writer] += 1
        buckets.sort(key=lambda bucket: (bucket.round, bucket.io_rank))
        return SavePlan(buckets, max(rounds.values(), default=0), pages)

    def contents(self, page: Page, fetched: Sequence[Tensor]) -> list[ItemBytes]:
        """Returns the items' bytes in a page, from the chunks of its bucket."""
        layout, chunks, found = self._layouts[page.file], iter(fetched), []
        for number, start, block in self._blocks(page):
            data = byte_view(block.values([next(chunks) for _ in block.fetches]))
            first = layout.offsets[number] + start
            skip = max(0, page.start - first)
            found.append(ItemBytes(number, start + skip, data[skip : page.stop - first]))
        return found

    def _holders(self, file: int, offset: int) -> Ranks:
        """Returns the ranks that hold the row of a tensor at a place in the file, or the row before it."""
        layout = self._layouts[file]
        for number in layout.items_near(offset, offset + 1):
            item, size = self._items[file][number], layout.sizes[number]
            if size and item.shape and (job := self._jobs.get(item)) is not None:
                row = min(offset - layout.offsets[number], size - 1) * item.shape[0] // size
                return job.shard_map.holders_of_rows(Box.whole(item.shape).along(0, row, 1))
        return ()

    def _pages(self, stripe: Stripe) -> Iterator[Page]:
        """Cuts pages that end on the items' grids where they can, so that equal layers share their programs."""
        layout, start = self._layouts[stripe.file], stripe.start
        while start < stripe.stop:
            stop = min(stripe.stop, start + self._page_bytes)
            for number in layout.items_near(stop, stop + 1) if stop < stripe.stop else ():
                offset = layout.offsets[number]
                if stop < offset + layout.sizes[number]:
                    edges = self._grid(self._items[stripe.file][number])[1]
                    stop = offset + edges[bisect.bisect_right(edges, stop - offset) - 1]
            yield Page(stripe.file, start, stop)
            start = stop

    def _grid(self, item: WriteItem) -> tuple[list[Box], list[int]]:
        """Cuts an item into boxes that each fit a page. Returns them, and the offsets of their starts and its end."""
        most = computed.BLOCK_BYTES if isinstance(item.name, Computed) else self._page_bytes
        if (key := (item.shape, item.dtype.itemsize, most)) not in self._grids:
            boxes = list(Box.whole(item.shape).split(most // item.dtype.itemsize))
            self._grids[key] = boxes, [0, *itertools.accumulate(box.numel * item.dtype.itemsize for box in boxes)]
        return self._grids[key]

    def _blocks(self, page: Page) -> Iterator[tuple[int, int, FetchedBlock]]:
        """Yields what fills a page: the number of an item, an offset in it, and the block that starts there.

        An expression is evaluated for whole boxes of its grid, so that its rounding does not depend on the stripes.
        """
        layout = self._layouts[page.file]
        for number in layout.items_near(page.start, page.stop):
            item, offset, size = self._items[page.file][number], layout.offsets[number], layout.sizes[number]
            start, stop = max(0, page.start - offset), min(size, page.stop - offset)
            if start >= stop:
                continue
            if isinstance(item.name, Computed):
                boxes, edges = self._grid(item)
                for index in range(bisect.bisect_right(edges, start) - 1, bisect.bisect_left(edges, stop)):
                    yield number, edges[index], computed.block(item.name, boxes[index])
                continue
            for box in _boxes_between(item.shape, start // item.dtype.itemsize, stop // item.dtype.itemsize):
                yield number, start, FetchedBlock([(item, box)])
                start += box.numel * item.dtype.itemsize


def _held_ranges(job: Job, rank: int) -> list[tuple[Ranks, tuple[int, int]]]:
    """Returns the holders of each slice that the rank holds, and the range of the tensor's bytes that it spans."""
    stride, found = row_major(job.shard_map.shape), []
    for holders, (box, _) in job.shard_map.slices:
        if rank in holders:
            first = dot(box.start, stride)
            found.append((holders, (first * job.itemsize, (first + span(box.size, stride)) * job.itemsize)))
    return found


@functools.lru_cache(maxsize=4096)
def _boxes_between(shape: tuple[int, ...], start: int, stop: int) -> tuple[Box, ...]:
    """Returns the boxes that make up a run of a tensor's elements, in row-major order."""
    if start >= stop or not shape:
        return (Box.whole(shape),) if start < stop else ()
    row = row_major(shape)[0]

    def in_row(index: int) -> list[Box]:
        inner = _boxes_between(shape[1:], max(0, start - index * row), min(row, stop - index * row))
        return [Box((index, *box.start), (1, *box.size)) for box in inner]

    first, last = -(-start // row), stop // row
    if first > last:
        return tuple(in_row(last))
    whole_rows = [Box.whole(shape).along(0, first, last - first)] if last > first else []
    return (*in_row(first - 1), *whole_rows, *in_row(last))
