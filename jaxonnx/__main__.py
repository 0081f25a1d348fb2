from jaxonnx._cli.commands import main

raise SystemExit(main())
