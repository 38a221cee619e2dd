"""The options that make a reply be drawn, and not decoded greedily."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

import click

from replaycert.terminal import options

if TYPE_CHECKING:
    from replaycert.certs.sampling import Sampling

sampling_options = options.together(
    click.option(
        "--temperature",
        type=float,
        metavar="T",
        help="Sample the reply. `run` and `certify` need a rule for this.",
    ),
    click.option("--top-p", type=float, metavar="P", help="Among the best tokens with this mass."),
    click.option("--top-k", type=int, metavar="K", help="Among so many of the best tokens."),
    click.option("--seed", type=int, metavar="N", help="For sampling. By default, one is drawn."),
)


@dataclass(frozen=True)
class SamplingOptions:
    temperature: float | None
    top_p: float | None
    top_k: int | None
    seed: int | None

    def sampling(self) -> "Sampling | None":
        from replaycert.certs.sampling import Sampling

        given = {key: value for key, value in asdict(self).items() if value is not None}
        if given and self.temperature is None:
            raise click.UsageError("--top-p, --top-k and --seed go with --temperature.")
        return Sampling(**given) if given else None
