"""The Stoker server. Its interface is the `stoker` command and HTTP; the rest is private."""

__version__ = "0.1.0"
__all__ = ["__version__"]
