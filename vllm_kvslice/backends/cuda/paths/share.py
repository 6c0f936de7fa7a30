"""Reading a prefix that several requests share only once, inside our decode attention."""

from vllm_kvslice import settings
from vllm_kvslice.backends.cuda.paths.decode import DECODE
from vllm_kvslice.backends.cuda.route import Engine, Path, Verdict
from vllm_kvslice.settings import Settings


class Share(Path):
    name, title, variable = "share", "prefix sharing", settings.SHARE
    supports = DECODE.supports
    needs = DECODE

    def is_on(self, chosen: Settings) -> bool:
        return chosen.share

    def approve(self, chosen: Settings, engine: Engine) -> Verdict:
        return Verdict(True, "decode attention reads a prefix that requests share only once")


SHARE = Share()
