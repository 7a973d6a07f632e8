# 16 questions with two choices each, which make one batch of 32 prompts.
task: capitals
dataset_path: json
dataset_kwargs:
  data_files:
    test: tasks/capitals.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: "The capital of {{country}} is"
doc_to_choice: cities
doc_to_target: answer
metric_list:
  - metric: acc
