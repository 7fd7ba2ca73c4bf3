"""`python -m shardwise` is the `shardwise` command."""

import sys

from shardwise.launch.cli import main

sys.exit(main())
