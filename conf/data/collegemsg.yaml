# @package _global_
# CollegeMsg: timed messages between students, with no features.
defaults:
  - override /task: link

data:
  reader: collegemsg
  root: data       # the folder that holds CollegeMsg.txt
  split: null      # [train, val, test] shares, by time; null is 70/15/15
model:
  layers: 1
trainer:
  temporal: last
  fanout: 20
  steps: 2
task:
  embedding:
    lr: 0.005
rounds: 40
eval:
  every: 2
