"""The `tvm.backends` entry point, which runs at every `import tvm`."""


def load() -> None:
    """Importing the package has loaded the library, which is all that there is to do."""
