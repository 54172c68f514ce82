"""What the commands draw: the routes and compare pages, the routes in a terminal, and the sweep's plot."""
