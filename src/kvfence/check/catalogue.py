"""A catalogue of advisories that the user supplies, joined with kvfence's own."""

from pathlib import Path

from packaging.version import Version

from kvfence.catalog.advisories import Catalogue, CatalogueFile, built_in
from kvfence.text import read_toml

VERSION = 1
_SHAPE = "The manual's page on `check` gives the fields of a catalogue of advisories"


def read_catalogue(path: Path | None) -> Catalogue:
    """kvfence's own advisories and those in a user's file. Of two with one id, the later holds."""
    own = built_in()
    if path is None:
        return own
    file = read_toml(path, CatalogueFile, VERSION, _SHAPE)
    ours, theirs = ({a.id.lower(): a for a in each} for each in (own.advisories, file.advisory))
    if file.date < own.date:
        # It cannot vouch for a release against what was learnt since.
        added = (advisory for id, advisory in theirs.items() if id not in ours)
        return Catalogue(own.date, own.newest, (*own.advisories, *added))
    newest = {str(name): max(Version(n), own.newest[name]) for name, n in file.newest.items()}
    changed = tuple(a.id for id, a in ours.items() if theirs.get(id, a) != a)
    return Catalogue(file.date, {**own.newest, **newest}, tuple((ours | theirs).values()), changed)
