"""Print the tables of docs/speed.md. Name sections to run only those: make bench ONLY="cards estimators" """

import os
import subprocess
import sys

# Each section's title, and core count. It runs in a separate process, with Rachel and its peers on the same cores.
SECTIONS = {
    "cards": ("The card game", 1),
    "throughput": ("Steps of training", 1),
    "thresholds": ("Time to Gymnasium's thresholds", 1),
    "rules": ("Games in ordinary Python", 1),
    "cfr": ("Hidden information", 1),
    "other_envs": ("Envs of other shapes", 1),
    "networks": ("Networks", 1),
    "wide_network": ("A wide network", 2),
    "estimators": ("Estimators", 2),
    "other_data": ("Data of other shapes", 2),
    "solving": ("Solving and evaluating", 2),
    "commands": ("Commands and sweeps", 2),
    "playground": ("The playground", 2),
}

if __name__ == "__main__":
    available_cores = sorted(os.sched_getaffinity(0))
    for name in sys.argv[1:] or SECTIONS:
        title, cores = SECTIONS[name]
        print(
            f"\n## {title} ({cores} core{'s' if cores > 1 else ''})\n\n| Work | Rachel | Beside | Remarks |\n"
            + "|---" * 4
            + "|",
            flush=True,
        )
        os.sched_setaffinity(0, available_cores[:cores])
        threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), str(cores))
        subprocess.run(
            [sys.executable, "-W", "ignore", "-m", f"benchmarks.{name}"], env=os.environ | threads, check=True
        )
