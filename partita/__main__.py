"""`python -m partita` is the `partita` command."""

import sys

from service.cli.main import main

sys.exit(main())
