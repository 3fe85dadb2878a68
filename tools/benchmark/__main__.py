from pathlib import Path
from typing import Any

import click

from tools.benchmark.report import write_report
from tools.benchmark.runner import Runner
from tools.benchmark.setting import open_setting, setting_options
from tools.common import Tool


@click.command(cls=Tool)
@setting_options
@click.option("-m", "--method", "labels", multiple=True, required=True, help="May be repeated.")
@click.option("-s", "--seed", "seeds", type=int, multiple=True, default=[0], help="Likewise.")
def main(labels: list[str], seeds: list[int], device: str | None, **options: Any) -> None:
    """Take each method through DOMAINS, under ROOT/<domain>/{train,test}/<class>.

    A method of `adapt`, or none, gets labels for the first domain only. A method may carry
    settings of its own, as in duct:duct.transport=0:duct.similarity=false.
    """
    out: Path = options["out"]
    runner = Runner(open_setting(**options), out, device)
    for label in labels:
        runner.check(label)
    runs = [runner.run(label, seed) for seed in seeds for label in labels]
    click.echo(write_report(out, runner.setting, runs))


if __name__ == "__main__":
    main()
