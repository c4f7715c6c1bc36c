_target_: pvlight.models.losses.CrossEntropyDiceLoss
dice_weight: 0.5
