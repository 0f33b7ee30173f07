"""Identifies the installed release."""


def get_package_version() -> str:
    # Importing importlib.metadata would slow down every command's startup.
    from importlib.metadata import version

    return version("shotcaller")
