"""Callbacks for LiteLLM's proxy: `kvfence.litellm.before_gateway` and `kvfence.litellm.alone`."""

SECRET_VARIABLE = "KVFENCE_SECRET"


def __getattr__(name: str) -> object:
    """Make a callback when LiteLLM asks for it, since only then is LiteLLM there to import."""
    if name not in ("before_gateway", "alone"):
        raise AttributeError(f"kvfence.litellm has before_gateway and alone, but no {name}")
    from kvfence.gateway.config.secret import read_secret
    from kvfence.litellm.callback import Callback

    return Callback(read_secret("secret", SECRET_VARIABLE, None) if name == "alone" else None)
