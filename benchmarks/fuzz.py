"""Feed damaged files to every reader. Each must give a RollwrightError or a right result.

A case is decided by its target and its number: `--only tracks --first 7 --cases 1` repeats one.
"""

import argparse
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))  # the targets are the tests' own

from jobs import table

from tests.fuzzing import checkpoints, foreign, running, texts

CASES = {
    checkpoints.checkpoint_bytes: 3000,
    checkpoints.checkpoint_structure: 3000,
    checkpoints.checkpoint_use: 500,
    checkpoints.trackers: 1000,
    checkpoints.extractor_graphs: 1000,
    checkpoints.checkpoint_resume: 500,
    checkpoints.run_resume: 100,
    foreign.sb3_zips: 1500,
    foreign.sb3_statistics: 500,
    foreign.npz_datasets: 3000,
    foreign.minari_datasets: 500,
    texts.configs: 1000,
    texts.zoo_files: 1000,
    texts.sweep_files: 1000,
    texts.tracks: 10_000,
    texts.recordings: 5000,
    texts.logs: 500,
    texts.drawn_logs: 20,
}


def main():
    targets = {target.__name__: target for target in CASES}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=targets, default=list(targets))
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    parser.add_argument("--cases", type=int, help="of each target")
    options, rows = parser.parse_args(), []
    for name in options.only:
        count, began = options.cases or CASES[targets[name]], time.process_time()
        tally = running.run(targets[name], range(options.first, options.first + count))
        for number, failure in tally.failures.items():
            print(f"{name} {number}: {failure[-2000:]}", flush=True)
        outcomes = tally.outcomes["refused"], tally.outcomes["read"], len(tally.failures)
        rows.append([name, count, *outcomes, round(time.process_time() - began)])
    table("Target | Cases | Refused | Read | Failed | CPU seconds", rows)
    return any(row[4] for row in rows)


if __name__ == "__main__":
    sys.exit(main())
