"""From specialised IR to loop IR: every decision about loops, tiles and memory."""
