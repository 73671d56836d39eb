"""Speed beside the alternatives, on fast and slow links, and the costs that a GPU would have to wait for."""
