from canter.cli.main import main

raise SystemExit(main())
