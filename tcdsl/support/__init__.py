"""What every stage may use: errors and their hints, stack room, shipped files and a bounded cache."""
