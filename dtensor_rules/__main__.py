import sys

from dtensor_rules.cli import main

sys.exit(main())
