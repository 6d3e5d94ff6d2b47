"""The command that measures."""

from argparse import Namespace

from harness.plan.sweep import expand


def run(arguments: Namespace) -> int:
    sweep = expand(arguments.overrides, arguments.config_dir)
    # Imported only now, so that a misspelt setting is answered at once.
    from harness.cli.rows import print_json, print_rows
    from harness.launch.local import run_locally
    from harness.plan.checks import check_models
    from harness.plan.jobs import jobs_of
    from harness.publish.table import settings_columns, table

    jobs = jobs_of(sweep)
    if not sweep.options.dry_run:
        rows = run_locally(sweep, jobs)
        print_rows(rows, sweep.options.results_dir, as_json=arguments.json)
        return int(any(row.status in ("error", "timeout") for row in rows))
    check_models(jobs)
    if arguments.json:
        print_json([{"trial": job.trial} for job in jobs])
    else:
        print(f"{table(settings_columns([job.trial for job in jobs]))}\n\n{len(jobs)} trials")
    return 0
