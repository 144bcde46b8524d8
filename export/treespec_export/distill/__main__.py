from treespec_export.distill.cli import main

main()
