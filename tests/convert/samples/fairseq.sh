fairseq-train --task language_modeling --arch transformer_lm \
  --optimizer adam --adam-betas '(0.9, 0.98)' --weight-decay 0.01 --clip-norm 0.5 \
  --lr 5e-4 --lr-scheduler polynomial_decay --warmup-updates 4 --max-update 500 \
  --batch-size 1 --update-freq 2 \
  --fp16-scale-window 64 --fp16-scale-tolerance 0.25 --threshold-loss-scale 1 \
  --min-loss-scale 0.01 --fp16 data-bin/corpus
