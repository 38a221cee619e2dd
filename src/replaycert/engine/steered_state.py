"""A state under a static vector, which is written at every position of every pass."""

from collections.abc import Mapping

from replaycert.engine.engine import Engine
from replaycert.engine.memo import Memo
from replaycert.engine.prefix_cache import PrefixCache
from replaycert.engine.rows import Floats, Result, Rows, Site, Write
from replaycert.engine.state import State


def prefixes_under(engine: Engine, directions: Mapping[int, Floats], budget: int) -> PrefixCache:
    """A prefix cache for one vector alone. Its rows never enter the engine's."""
    static = [(Site(block, "output"), values) for block, values in directions.items()]
    return PrefixCache(engine.backend, budget, static)


class SteeredState(State):
    def __init__(self, plain: State, prefixes: PrefixCache) -> None:
        abi, token = plain.abi, plain.subject_token
        super().__init__(plain.engine, plain.client, plain.prompt_ids, abi, subject_token=token)
        self.sampler, self.precisions = plain.sampler, plain.precisions
        self.prefixes, self.memo = prefixes, Memo()
        self.resumes = False  # the vector may write below the first port, and must be seen to fire
        self.fired: list[int] = []
        """How often each of the vector's writes was applied, in every pass above the snapshot."""

    def run(self, *rows: Rows) -> list[Result]:
        results = []
        for asked, result in zip(rows, super().run(*map(self._steered, rows)), strict=True):
            own = len(asked.writes)
            self.fired += result.fired[own:]
            results.append(result._replace(fired=result.fired[:own]))
        return results

    def _steered(self, rows: Rows) -> Rows:
        every_row = range(len(rows.ids))
        static = (Write(site, every_row, v, relative=False) for site, v in self.prefixes.static)
        return rows.but(writes=[*rows.writes, *static])
