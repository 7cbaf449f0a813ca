# Movies of three genres, with their directors and actors.
defaults: [pyg, _self_]
kind: IMDB
