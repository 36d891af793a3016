"""`python -m rollwright`."""

from rollwright.cli.main import main

main()
