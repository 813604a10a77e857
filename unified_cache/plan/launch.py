"""The part of a server's launch that changes what a token or a state costs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Launch:
    model: str
    tp: int = 1
    dtype: str = "auto"
    kv_cache_dtype: str = "auto"
    mamba_ssm_dtype: str | None = None
    trust_remote_code: bool = False

    def flags(self) -> list[str]:
        """SGLang's flags for whatever is not its default."""
        values = {
            "--tp-size": self.tp,
            "--dtype": self.dtype,
            "--kv-cache-dtype": self.kv_cache_dtype,
            "--mamba-ssm-dtype": self.mamba_ssm_dtype,
        }
        given = [pair for pair in values.items() if pair[1] not in (1, "auto", None)]
        return [str(word) for pair in given for word in pair]
