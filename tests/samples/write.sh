#!/usr/bin/env bash
# Run in a new folder that holds a copy of format-1/tables.
set -euo pipefail
small=(model.hidden=2 strategy=fedadam rounds=2 data=partitions)
fedgraph schema data.nodes=tables/nodes.csv data.edges=tables/edges.csv data.owner=owner
fedgraph partition data=tables data.nodes=tables/nodes.csv data.edges=tables/edges.csv data.schema=schema.yaml \
    partition=column partition.column=owner out=parts
for owner in a b; do
    fedgraph import name=$owner data.nodes=tables/nodes-$owner.csv data.edges=tables/edges.csv schema=schema.yaml \
        data.unknown_nodes=drop out=imported/$owner
done
fedgraph simulate "${small[@]}" data.root=imported out=run
fedgraph predict run=run out=predictions.csv
fedgraph server insecure=true clients=2 model.hidden=2 rounds=1 out=deployed &
for owner in a b; do
    fedgraph client insecure=true folder=imported/$owner allow=features out=state/$owner &
done
wait
rm -r run/report.html deployed state/b
sed -i.old "s|$PWD/||" run/config.yaml && rm run/config.yaml.old
