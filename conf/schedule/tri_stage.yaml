name: tri_stage
