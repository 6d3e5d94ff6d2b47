#!/bin/bash
# Measures a sweep as an array of any size:
#
#     sbatch --array=0-7 jobs/sweep.sbatch +sweep=llama_ctx
#
# Options before the script's name overrule those below: --gres=gpu:8 for trials on eight cards, --gres=none for none.
#SBATCH --job-name=harness
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=2
#SBATCH --gres=gpu:1
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

set -euo pipefail

# Slurm runs a copy of this script, so only the controller knows which checkout it came from.
original=$(scontrol show job "${SLURM_JOB_ID:-}" 2>/dev/null | sed -n '0,/^ *Command=/s/^ *Command=//p') || true
checkout=${original%%/jobs/sweep.sbatch*}

for python in "${HARNESS_PYTHON:-}" "${VIRTUAL_ENV:+$VIRTUAL_ENV/bin/python}" "$checkout/.venv/bin/python" \
    .venv/bin/python python3 python; do
    if [[ -n ${HARNESS_PYTHON:-} ]] || "$python" -c 'import harness.cli, hydra' 2>/dev/null; then
        exec "$python" -m harness task "$@"
    fi
done
echo "error: No Python here has the harness. Run 'make install', activate its environment, or set HARNESS_PYTHON." >&2
exit 2
