from devwatch.cli import main

raise SystemExit(main())
