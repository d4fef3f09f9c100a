"""The `moelab` command, with errors as one line."""

import sys
from importlib.util import find_spec


def main() -> None:
    try:
        from moelab.cli import app

        app(prog_name="moelab")
    except ModuleNotFoundError as error:
        extra = "notebooks" if "moelab.cli" in sys.modules and find_spec("pandas") else "lab"
        sys.exit(f"moelab: {error.name} is not installed; in moelab's checkout, run: pip install '.[{extra}]'")
    except (ValueError, TypeError, OSError, ArithmeticError, RuntimeError) as error:
        if sys.flags.dev_mode:  # python -X dev -m moelab shows the traceback
            raise
        sys.exit(f"moelab: {error}")


if __name__ == "__main__":
    main()
