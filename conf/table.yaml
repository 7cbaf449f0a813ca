# Any setting of `fedgraph simulate` may be given too, and holds for every cell. key=a,b,c gives values to tune among.
methods: ???        # rows: options of strategy, each alone or as 'Title: option key=value ...'
datasets: ???       # columns: options of data, in the same form
seeds: 3            # how many, from 0, or a list of them; the first one tunes
trials: 4           # runs that each cell may use for tuning; 1 keeps the settings as they are
tuned: [optimizer.lr, strategy.mu, strategy.lr, strategy.sharpness, strategy.eps1]  # if a cell has them
reach: 10           # those are tried between their value divided by this and multiplied by it
plugins: []         # Python files or modules to load, which register methods and models
out: null           # the table's folder, whose finished runs are used again; null is runs/<date>-<time>
