from vllm_kvslice.cli import main

raise SystemExit(main())
