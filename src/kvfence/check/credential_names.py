"""Names that end like a credential's, but stand for something else."""

import re

_NO_CREDENTIAL = re.compile(
    r"(?:(?:merge|map|topology|label|selector|annotation|taint|sort|partition|primary|foreign"
    r"|routing|cache|header|public|pub|existing[_-]?secret)[_-]?keys?"
    r"|(?<![a-z])(?:[be]os|pad|unk|sep|cls|mask|stop|start|end|image|special|per|first)[_-]token"
    r"|(?:existing|pull|from|tls)[_-]?secret)\Z",
    re.I,
)


def is_no_credential(text: str) -> bool:
    """Whether the text ends in a name such as topologyKey, eos_token or imagePullSecret."""
    return bool(_NO_CREDENTIAL.search(text[-32:]))
