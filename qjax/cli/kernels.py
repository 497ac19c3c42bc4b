"""`qjax kernels`: what runs the integer layers on this machine."""

from qjax.cli.shared import start_jax, stdout


def kernels() -> None:
    """Say which kernels run on this processor, and build the native ones if that is still to do."""
    start_jax()
    from qjax.native import library

    found = library.kernels()
    if found.path:
        stdout.print(f"CPU kernels: native ({found.path}). Set {library.SETTING}=xla to turn them off.")
    else:
        stdout.print(f"CPU kernels: XLA. There are no native ones, since {found.reason}.")
