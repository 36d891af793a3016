"""Training in compiled environments: steps and updates in one program."""
