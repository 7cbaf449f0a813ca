# Any setting of `fedgraph simulate` is accepted too, and applies to every cell. key=a,b,c lists values to tune among.
methods: ???        # the rows: options of strategy, each alone or as 'Title: option key=value ...'
datasets: ???       # the columns: options of data, in the same form
seeds: 3            # the number of seeds, counted up from 0, or a list
trials: 4           # tuning runs per cell; 1 turns tuning off
tuned: [optimizer.lr, strategy.mu, strategy.lr, strategy.sharpness, strategy.eps1]  # the settings to tune, where a cell has them
reach: 10           # a tuned value varies up or down by at most this factor
plugins: []         # Python files or modules that register models, strategies, hooks or partitioners
out: null           # the table's folder; null is runs/<date>-<time>
