"""The word problems that the shipped bundle is trained and tested on."""
