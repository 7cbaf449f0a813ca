name: full_batch
epochs: 1           # passes over a client's examples per round
steps: null         # optimiser steps per round; if set, it replaces epochs
