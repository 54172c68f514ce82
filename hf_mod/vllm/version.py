"""The plugin uses parts of vLLM that are no public API, so it names a version that it was not tested with."""

import logging

from hf_mod.model.errors import MoDError

TESTED = "0.36.0"
logger = logging.getLogger("vllm.hf_mod")  # under vLLM's own, whose handlers it shares
failure: Exception | None = None  # why the plugin could not hook into vLLM


def check_version(version: str) -> None:
    if failure is not None:
        raise MoDError(f'hf-mod does not work with vLLM {version} ({failure}). Run: pip install "vllm=={TESTED}"')
    if version.partition("+")[0] != TESTED:
        logger.warning("hf-mod was tested with vLLM %s alone, and this is %s.", TESTED, version)
