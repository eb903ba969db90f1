"""What `symgraph tsne` saves: the coordinates, pictures and a page. Users' text stays text in all of them."""
