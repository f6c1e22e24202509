"""What clients, the controller, agents and keepers say to each other, and how they meet."""
