from phisdk.cli import main

raise SystemExit(main())
