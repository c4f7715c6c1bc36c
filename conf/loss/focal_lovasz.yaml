_target_: pvlight.models.losses.FocalLovaszLoss
gamma: 2.0
focal_weight: 1.0
lovasz_weight: 1.0
