from tests.cli.conftest import kvfence

__all__ = ["kvfence"]
