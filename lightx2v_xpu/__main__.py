import sys

from lightx2v_xpu.cli import main

sys.exit(main())
