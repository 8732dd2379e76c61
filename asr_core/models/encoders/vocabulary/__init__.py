"""The vocabulary of a pretrained head: letters or word pieces, and MMS's languages."""
