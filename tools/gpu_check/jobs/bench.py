"""One workload's benchmark, in a form that survives the loss of a contender.

Its arguments are the workload's name, and a map from each contender to its worker's command.
The rounds start afresh whenever a contender joins, so that there are figures even if the next one never does.
"""

import json
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

from benchmarks.rounds import BenchError, Timing, Worker, run_rounds, start
from gpu_check.jobs import Job, save


def main(job: Job) -> None:
    rounds, steps = (5, 5) if job.device == "cuda" else (2, 1)
    workload, workers = job.arguments
    data: dict[str, Any] = {"timings": [], "errors": []}
    entries: list[tuple[Worker, Timing]] = []
    with ExitStack() as cleanup:
        for contender, command in json.loads(workers).items():
            print(f"starting {contender}", flush=True)
            try:
                worker = Worker(contender, [*command, contender, workload, job.size, "0.1", job.device], {}, cleanup)
                entries.append((worker, start(contender, worker)))
            except BenchError as error:
                data["errors"].append(str(error))
                save(job.result, data)
                continue
            while entries:
                try:
                    run_rounds(entries, rounds, steps)
                    break
                except BenchError as error:
                    data["errors"].append(str(error))
                    entries = [entry for entry in entries if entry[0].process.returncode is None]
            data["timings"] = [asdict(timing) | {"median_ms": timing.median_ms} for _, timing in entries]
            save(job.result, data)


if __name__ == "__main__":
    main(Job.from_command_line())
