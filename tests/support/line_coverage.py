"""Counts the package's lines that the tests run, in pytest's processes and in every rank that they fork.

Set LINE_COVERAGE to a folder to measure, and run this file on that folder for the figure. SlipCover instruments the
package alone; a tracing tool would also slow torch's Python code, where the tests spend most of their time. Programs
that the tests start afresh, such as the examples, are not counted.
"""

import os
import pickle
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[2] / "lightning_tp_ckpt"
FOLDER = os.environ.get("LINE_COVERAGE")

if FOLDER:
    import slipcover

    # Probes stay in place. Taking them out once they have fired would cost every forked rank half a second anew.
    _measuring = slipcover.Slipcover(d_miss_threshold=-1)
    slipcover.ImportManager(_measuring, slipcover.FileMatcher([PACKAGE])).__enter__()
    _inherited = set()  # the files whose lines a rank need not list, since its parent will
    os.register_at_fork(after_in_child=lambda: _inherited.update(_measuring.code_lines))


def save():
    """Call it last in a process. `get_coverage` would read all the sources again, in each of thousands of ranks."""
    if FOLDER:
        for name, lines in _measuring._get_newly_seen().items():
            _measuring.all_seen[name].update(lines)
        with tempfile.NamedTemporaryFile(dir=FOLDER, delete=False) as file:
            own = {name: lines for name, lines in _measuring.code_lines.items() if name not in _inherited}
            pickle.dump((own, dict(_measuring.all_seen)), file)
        os.rename(file.name, f"{file.name}.pickle")  # a rank may be killed at any moment


def report(folder):
    lines, seen = defaultdict(set), defaultdict(set)
    for path in Path(folder).glob("*.pickle"):
        for total, by_file in zip((lines, seen), pickle.loads(path.read_bytes()), strict=True):
            for name, numbers in by_file.items():
                total[name].update(numbers)
    ran, count = sum(len(seen[name] & lines[name]) for name in lines), sum(map(len, lines.values()))
    print(f"The tests ran {ran / count:.1%} of the package's {count:,} executable lines.")


if __name__ == "__main__":
    report(sys.argv[1])
