"""`python -m partita` is the `partita` command."""

import sys

from partita.cli.main import main

sys.exit(main())
